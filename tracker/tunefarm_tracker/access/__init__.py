"""Who may call the tracker, and how it is reached: listeners, TLS, tokens and roles."""
