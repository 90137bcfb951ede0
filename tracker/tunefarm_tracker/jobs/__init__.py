"""A job's life: accepting it, its search and its final round."""
