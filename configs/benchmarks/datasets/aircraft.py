# FGVC Aircraft, by variant. --data holds data/.
train = dict(type='mmpretrain.FGVCAircraft', split='trainval')
tuning = dict(train, split='val')
test = dict(train, split='test')
metric = 'mean_per_class'
