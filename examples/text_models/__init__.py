"""The examples' networks: `next_token` for text and playlists, and two for translation.

Those are `transformer` and `recurrent`, which both decode with `search`.
"""
