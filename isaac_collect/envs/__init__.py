"""One small env protocol, and one adapter per simulator."""
