"""From a conversation to a prompt, through the checkpoint's chat template."""
