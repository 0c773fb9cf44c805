# Each target sets up what it needs in $(VENV). ARGS passes more arguments to its command.
VENV ?= .venv
PY := $(VENV)/bin/python
SUPPORTED := import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c '$(SUPPORTED)' 2>/dev/null && echo $$p && break; done)
STUDIES := momentum moments ten_tasks ranking search smallest_gap
PAPERS := reuss rodriguez_garcia_rotated rodriguez_garcia_split rodriguez_garcia_cifar zhankov
CLOSED := closed_gap closed_gap_nag closed_gap_search closed_gap_soap closed_gap_cheaper closed_gap_lpr
GUARD := guard guard_split
BENCHMARKS := speed start_up exactness scaling frozen intervals growth probe_costs \
	training_cost folder_memory subset_size verdicts gpu report_speed planted_causes ladder \
	watching head_only

# What `make test-quick` runs: the numbers, the stored formats, and a short run of every part.
QUICK := metrics runs config data evaluation methods models optimizers probes recording utils \
	training/test_pinned_runs.py

.PHONY: run test test-quick lint benchmark grid tables figures docs site reproduce reproduce-quick noise \
	split_mnist_replay $(STUDIES) studies $(PAPERS) de_lange_cifar papers leaderboard $(CLOSED) \
	$(GUARD) guard_language pacs rewarming avalanche $(BENCHMARKS)

run: $(VENV)/.installed
	$(PY) -m stability_gap.train optimizer=rmsprop $(ARGS)

test: $(VENV)/.dev
	$(PY) -m pytest -n auto --maxprocesses 4 --dist worksteal --durations 10 $(ARGS)

test-quick: $(VENV)/.dev
	$(PY) -m pytest -n auto --maxprocesses 4 --dist worksteal $(addprefix tests/,$(QUICK)) $(ARGS)

lint: $(VENV)/.dev
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(VENV)/bin/lint-imports --no-logo

benchmark grid split_mnist_replay $(CLOSED) $(GUARD) $(STUDIES) $(PAPERS) de_lange_cifar: $(VENV)/.installed
	$(PY) -m stability_gap.train experiment=$@ $(ARGS)

studies: $(STUDIES)

papers: $(PAPERS)
	$(PY) -m studies.replications

leaderboard: $(VENV)/.installed
	$(PY) -m stability_gap.leaderboard run $(ARGS)

noise: $(VENV)/.installed
	$(PY) -m stability_gap.train experiment=whole_test_set $(ARGS)
	$(PY) -m stability_gap.train experiment=control $(ARGS)

tables figures reproduce reproduce-quick: $(VENV)/.installed
	$(PY) -m studies.thesis $@ $(ARGS)

docs: $(VENV)/.installed
	$(PY) -m studies.thesis docs --out docs
	$(PY) -m studies.findings --out docs/results
	$(PY) -m studies.replications --out docs/results
	$(PY) -m stability_gap.leaderboard page --out docs/results
	$(PY) -m stability_gap.plot multirun_outputs/benchmark --kind switch --format png \
		--out docs/images --where optimizer=sgd,rmsprop,adam --best \
		--name SGD optimizer=sgd --name RMSprop optimizer=rmsprop --name Adam optimizer=adam

# Each build starts afresh, since Sphinx repeats no warning about a page that it has cached.
site: $(VENV)/.dev
	rm -rf build/site
	$(PY) -m sphinx --quiet --fail-on-warning --conf-dir docs/site . build/site $(ARGS)
	@echo 'Open build/site/index.html in a browser.'

watching: $(VENV)/.transformers downloads/english.txt downloads/german.txt
head_only: $(VENV)/.timm downloads/PACS

pacs: $(VENV)/.timm $(VENV)/.lora downloads/PACS
	$(PY) -m stability_gap.train experiment=$@ $(ARGS)

rewarming guard_language: $(VENV)/.transformers downloads/english.txt downloads/german.txt
	$(PY) -m stability_gap.train experiment=$@ $(ARGS)

downloads/PACS:
	git clone --depth 1 https://github.com/MachineLearning2020/Homework3-PACS $@.tmp
	mv $@.tmp/PACS $@
	rm -rf $@.tmp

# From Debian's packages fortunes and fortunes-de, in which a line of % ends each quotation.
FORTUNES ?= /usr/share/games/fortunes
downloads/english.txt: FILES := cookie computers people science politics work men-women art wisdom \
	law literature education
downloads/german.txt: FILES := de/zitate
downloads/english.txt downloads/german.txt:
	mkdir -p downloads
	sed 's/^%$$//' $(addprefix $(FORTUNES)/,$(FILES)) > $@.tmp
	mv $@.tmp $@

avalanche: $(VENV)/.avalanche
	$(PY) benchmarks/beside_avalanche.py $(ARGS)

$(BENCHMARKS): $(VENV)/.installed
	$(PY) benchmarks/$@.py $(ARGS)

$(VENV)/.created:
	@test -n "$(PYTHON)" || { echo "error: Python 3.11, 3.12 or 3.13 is needed." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	touch $@

$(VENV)/.installed: pyproject.toml | $(VENV)/.created
	@echo 'Installing into $(VENV). The first time, this takes a few minutes.'
	$(PY) -m pip install --quiet -e .
	touch $@

$(addprefix $(VENV)/.,avalanche lora timm transformers): $(VENV)/.%: $(VENV)/.installed
	$(PY) -m pip install --quiet -e '.[$*]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/.created
	@echo 'Installing into $(VENV). The first time, this takes a few minutes.'
	$(PY) -m pip install --quiet -e '.[dev]'
	touch $(addprefix $(VENV)/.,installed avalanche lora timm transformers) $@
