"""Update rules: what an optimizer makes of a gradient."""
