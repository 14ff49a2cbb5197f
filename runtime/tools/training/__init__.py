"""Fine-tunes a model's last layers. Serving code never imports this package."""
