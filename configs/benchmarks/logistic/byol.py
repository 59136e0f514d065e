# BYOL's transfer protocol: the default 45 values of l2, with a crop that covers the
# full short side.
preprocess = dict(resize=224, crop=224, interpolation='bicubic')
