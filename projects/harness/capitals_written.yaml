# Scored by what the model writes.
task: capitals_written
dataset_path: json
dataset_kwargs: {data_files: {test: projects/harness/capitals.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: "Spain: Madrid\nItaly: Rome\n{{country}}:"
doc_to_target: " {{choices[answer]}}"
generation_kwargs: {until: ["\n"], max_gen_toks: 6, do_sample: false}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
