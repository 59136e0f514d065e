# iNaturalist 2018. --data holds train_val2018/ and these two files.
train = dict(type='INaturalist', ann_file='train2018.json')
test = dict(train, ann_file='val2018.json')
