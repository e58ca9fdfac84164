"""The classes that a user's own layer extends. They mind the layout, so that it need not."""
