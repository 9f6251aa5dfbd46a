"""From bytes to pictures, frames and samples. Worker pools."""
