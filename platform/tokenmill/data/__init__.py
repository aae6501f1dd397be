"""From users' files to Arrow shards, and from shards to packed rows."""
