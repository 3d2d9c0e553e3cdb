"""What the operating system and the interpreter provide: files, locks, signals and limits."""
