"""The credential swap: tokens become real credentials on their way out, and replies are masked."""
