include: capitals.yaml
task: capitals_written
output_type: generate_until
doc_to_choice: null
doc_to_target: " {{cities[answer]}}"
generation_kwargs: {until: [".", ","], max_gen_toks: 8, do_sample: false}
metric_list: [{metric: exact_match}]
