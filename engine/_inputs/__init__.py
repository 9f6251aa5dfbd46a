"""From messages and files to token ids and tiles. Worker pools."""
