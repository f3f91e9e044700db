"""The examples' networks: `next_token` for text and playlists, and `translator`.

Both use one table, from `embedding`, for their input and their output.
"""
