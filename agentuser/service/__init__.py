"""The unprivileged entry point, which acts for one owner: authorise, dispatch, recover."""
