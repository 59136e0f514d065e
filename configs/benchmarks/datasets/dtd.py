# Describable Textures, split 1. --data holds images/ and imdb/.
train = dict(type='mmpretrain.DTD', split='trainval')
tuning = dict(train, split='val')
test = dict(train, split='test')
