"""The model of `half_life = "auto"`: a bank of filters per item, blended by online regression."""
