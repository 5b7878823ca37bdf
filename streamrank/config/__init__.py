"""Every option, declared once for the library, flags, files and environment variables."""
