"""Files of prompts: reading them, answering them, and resuming. Only the command line imports this."""
