"""Text and sound are sequences, whose samples differ in length.

Such a sample is kept as its raw content, and that is its identity. The edge's half of the model runs the
tokeniser or the feature extractor itself, so another one changes no record.
"""
