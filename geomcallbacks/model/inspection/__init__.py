"""The dry run, which learns from the user's steps how to run a group, and its task and loss."""
