"""Setting a host up, upgrading it and taking that away. An administrator runs this, as root."""
