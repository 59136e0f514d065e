# MSN's ImageNet table. To reproduce it exactly, pass MSN's splits as split_files.
shots = [1, 2, 5, '1%']
splits = 3
