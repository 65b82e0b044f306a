#include "builder/process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <thread>

#include "base/environment.hpp"

namespace bitkiln::jit {
namespace {

constexpr const char* kTimeoutVariable = "BITKILN_BUILD_TIMEOUT";
constexpr size_t kMaxOutput = 64 << 10;  // the first errors are the ones that matter
constexpr int kPollMilliseconds = 20;
constexpr int kLifelineDescriptor = 3;

struct Pipe {
  Descriptor read;
  Descriptor write;

  Pipe() {
    std::array<int, 2> ends{};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0) fail("cannot make a pipe: {}", system_error_text());
    read = Descriptor(ends[0]);
    write = Descriptor(ends[1]);
  }
};

Words variables_for(const Command& command) {
  Words variables;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    const std::string setting = *variable;
    if (!command.variables.contains(setting.substr(0, setting.find('=')))) {
      variables.push_back(setting);
    }
  }
  for (const auto& [name, value] : command.variables) {
    if (value) variables.push_back(name + "=" + *value);
  }
  return variables;
}

std::vector<char*> null_terminated(const Words& words) {
  std::vector<char*> pointers;
  for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// A command in a process group of its own, so that one signal reaches all that it starts.
class Child {
 public:
  explicit Child(const Command& command) {
    posix_spawn_file_actions_t actions;
    ::posix_spawn_file_actions_init(&actions);
    ::posix_spawn_file_actions_adddup2(&actions, output_.write.number(), STDOUT_FILENO);
    ::posix_spawn_file_actions_adddup2(&actions, output_.write.number(), STDERR_FILENO);
    ::posix_spawn_file_actions_adddup2(&actions, lifeline_.read.number(), kLifelineDescriptor);
    ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawnattr_t attributes;
    ::posix_spawnattr_init(&attributes);
    ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    const Words variables = variables_for(command);
    const int error =
        ::posix_spawn(&id_, command.words.front().c_str(), &actions, &attributes,
                      null_terminated(command.words).data(), null_terminated(variables).data());
    ::posix_spawnattr_destroy(&attributes);
    ::posix_spawn_file_actions_destroy(&actions);
    if (error != 0) {
      fail("cannot start {}: {}", command.words.front(), std::generic_category().message(error));
    }
    output_.write = Descriptor();
    ::fcntl(output_.read.number(), F_SETFL, O_NONBLOCK);

    // If this process dies, even by SIGKILL, the lifeline's writing end closes, and the kernel
    // tells the group that owns the reading end with the signal chosen here.
    ::fcntl(lifeline_.read.number(), F_SETOWN, -id_);
    ::fcntl(lifeline_.read.number(), F_SETSIG, SIGKILL);
    ::fcntl(lifeline_.read.number(), F_SETFL, O_ASYNC);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  ~Child() {
    if (!reaped_by_system_) ::kill(-id_, SIGKILL);
    while (::waitpid(id_, nullptr, 0) < 0 && errno == EINTR) {
    }
  }

  // Collects output for a moment.
  void read_into(std::string& output) const {
    pollfd readable{output_.read.number(), POLLIN, 0};
    if (::poll(&readable, 1, kPollMilliseconds) <= 0) return;
    std::array<char, kMaxOutput> buffer{};
    const ssize_t count = ::read(readable.fd, buffer.data(), buffer.size());
    if (count > 0) {
      output.append(buffer.data(), std::min<size_t>(count, kMaxOutput - output.size()));
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  // Nothing while it runs. It is left unreaped, so that its group's id cannot pass to another.
  std::optional<std::string> ending() {
    siginfo_t info{};
    if (::waitid(P_PID, id_, &info, WEXITED | WNOHANG | WNOWAIT) != 0) {
      // A program that ignores SIGCHLD gets no status; a failure then shows as missing output.
      reaped_by_system_ = true;
      return "";
    }
    if (info.si_pid == 0) return std::nullopt;
    if (info.si_code != CLD_EXITED) return text("was killed by signal {}", int{info.si_status});
    return info.si_status == 0 ? "" : text("exited with status {}", int{info.si_status});
  }

 private:
  Pipe output_;
  Pipe lifeline_;
  pid_t id_ = 0;
  bool reaped_by_system_ = false;
};

}  // namespace

double command_timeout_seconds() { return number_variable(kTimeoutVariable, 3600); }

Outcome run(const Command& command, const Progress& progress) {
  const std::chrono::duration<double> timeout(command_timeout_seconds());
  const auto start = std::chrono::steady_clock::now();
  progress.throw_if_cancelled();
  Child child(command);
  std::string output;
  while (true) {
    const std::optional<std::string> ending = child.ending();
    child.read_into(output);
    if (ending) return {*ending, output};
    progress.throw_if_cancelled();
    if (std::chrono::steady_clock::now() - start > timeout) {
      fail<Interrupted>("{} timed out after {} s and was stopped; {} sets the limit\n{}",
                        command.words.front(), timeout.count(), kTimeoutVariable, output);
    }
  }
}

}  // namespace bitkiln::jit
