# SUN397, split 1. --data holds SUN397/ and Partitions/.
train = dict(type='mmpretrain.SUN397', split='train')
test = dict(train, split='test')
