"""Colours, from Okabe and Ito's colour-blind-safe set. Shapes and words repeat what they say."""

INK, MUTED, RULE, MISSING = "#1c2430", "#5b6573", "#c9ced6", "#e3e5e9"
BLUE, VERMILION, GREEN = "#0072b2", "#d55e00", "#009e73"
ORANGE, SKY, PURPLE = "#e69f00", "#56b4e9", "#cc79a7"

LINES = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, INK)
DASHES = ("-", "--", ":", "-.")
PHASES = {
    "initial": RULE,
    "collapsed": ORANGE,
    "recovering": SKY,
    "acquired": GREEN,
    "compressing": PURPLE,
    "degenerate": VERMILION,
}
FORECAST = VERMILION
SEQUENTIAL, DIVERGING = "viridis", "RdBu"

FONT_SIZE = 9.0  # points
