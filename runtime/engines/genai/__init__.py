"""OpenVINO GenAI: text generation and Whisper."""
