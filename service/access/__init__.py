"""Who may call, and how many bytes they may hold."""
