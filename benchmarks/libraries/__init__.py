"""The set-ups of ``ecosystem.py``: small models on made-up data, in real libraries."""
