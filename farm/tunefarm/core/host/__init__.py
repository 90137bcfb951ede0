"""What a process needs of its host: folders, locks, logs, libraries and the environment."""
