"""Rewrites that find one stage, or one layer, where a file spells out several."""
