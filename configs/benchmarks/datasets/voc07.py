# Pascal VOC 2007. --data holds JPEGImages/, Annotations/ and ImageSets/.
train = dict(type='mmpretrain.VOC', split='trainval')
tuning = dict(train, split='val')
test = dict(train, split='test')
metric = 'mAP_11_points'
