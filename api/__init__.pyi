from .core.errors import ModelLoadError as ModelLoadError
from .core.errors import RankError as RankError
from .core.errors import RequestError as RequestError
from .core.errors import SpecstepError as SpecstepError
from .core.feed import Feed as Feed
from .core.outputs import CompletionOutput as CompletionOutput
from .core.outputs import RequestOutput as RequestOutput
from .core.request import LlmRequest as LlmRequest
from .core.results import Logprob as Logprob
from .core.sampling_params import GuidedDecodingParams as GuidedDecodingParams
from .core.sampling_params import SamplingParams as SamplingParams
from .core.scheduled import ScheduledRequests as ScheduledRequests
from .core.step import PassOutput as PassOutput
from .drafter import Drafter as Drafter
from .drafter import ModelDrafter as ModelDrafter
from .drafter import NGramDrafter as NGramDrafter
from .executor import DraftBudget as DraftBudget
from .executor import PyExecutor as PyExecutor
from .llm import LLM as LLM
from .models import ModelEngine as ModelEngine
from .sampler import TorchSampler as TorchSampler
from .sampler.grammar import GrammarCompiler as GrammarCompiler
from .speculative_config import DraftTargetDecodingConfig as DraftTargetDecodingConfig
from .speculative_config import KvCacheConfig as KvCacheConfig
from .speculative_config import NGramDecodingConfig as NGramDecodingConfig
from .startup import load_engine as load_engine

__version__: str
