"""The benchmark behind `deltarelay bench`."""
