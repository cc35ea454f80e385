"""Apply Gopher's rules and MinHash to the JSON Lines in raw/, whose rows have a `text`. Then `polyenc shard clean`.

Run it in an environment of its own: pip install 'datatrove[processing,io]' spacy
"""

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import MinhashDedupBuckets, MinhashDedupCluster, MinhashDedupFilter, MinhashDedupSignature
from datatrove.pipeline.filters import GopherQualityFilter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

steps = [
    ([JsonlReader("raw"), GopherQualityFilter(), JsonlWriter("good")], 1),
    ([JsonlReader("good"), MinhashDedupSignature("signatures")], 1),
    ([MinhashDedupBuckets("signatures", "buckets")], 14),  # A task for each MinHash bucket.
    ([MinhashDedupCluster("buckets", "copies")], 1),
    ([JsonlReader("good"), MinhashDedupFilter("copies"), JsonlWriter("clean")], 1),
]
for pipeline, tasks in steps:
    LocalPipelineExecutor(pipeline, tasks=tasks, workers=1).run()
