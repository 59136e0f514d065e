# MSN's ImageNet table. Give its published splits as split_files to repeat it exactly.
shots = [1, 2, 5, '1%']
splits = 3
