"""What the pages of `page.py` hold."""
