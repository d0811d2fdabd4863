"""From a source tree to a checked wheel."""
