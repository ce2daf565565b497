"""Shows the results of a suite, as text, as a page and as charts."""
