# Food-101. --data holds images/ and meta/.
train = dict(type='mmpretrain.Food101', split='train')
test = dict(train, split='test')
