"""One module for each kind of drawing, each with `draw(cells, results)`."""
