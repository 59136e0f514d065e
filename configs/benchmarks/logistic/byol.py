# BYOL's transfer protocol: the default's 45 values of l2, on the whole short side.
preprocess = dict(resize=224, crop=224, interpolation='bicubic')
