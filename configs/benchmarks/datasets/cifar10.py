# CIFAR-10. --data holds cifar-10-batches-py/.
train = dict(type='mmpretrain.CIFAR10', split='train', download=False)
test = dict(train, split='test')
