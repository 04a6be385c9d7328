"""Is it CT, on what scale, which way up, and where is its field of view?"""
