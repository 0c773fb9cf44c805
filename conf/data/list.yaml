name: list
_target_: stability_gap.data.dataset_list
datasets: ???
root: null
download: true
