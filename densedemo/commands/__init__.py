"""One file a command: flags in, a call of the library, output."""
