# Oxford-IIIT Pets. --data holds images/ and annotations/.
train = dict(type='mmpretrain.OxfordIIITPet', split='trainval')
test = dict(train, split='test')
metric = 'mean_per_class'
