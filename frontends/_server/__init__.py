"""What all protocols share: listening, access, bodies, errors and choices."""
