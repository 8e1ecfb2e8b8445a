"""Why memory ran out: pure rules over the figures."""
