#include "gptqmodel/exported.hpp"

namespace bitkiln::api {

const ForeignFunctions bitkiln_private_foreign{cuda::multiply_foreign, cuda::run_job, cuda::run_job,
                                               cuda::run_job};

}  // namespace bitkiln::api
