"""One owner's state file, its migrations, and all the SQL of the package."""
