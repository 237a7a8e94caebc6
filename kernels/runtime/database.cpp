#include "database.hpp"

#include <sys/stat.h>

#include <cstring>

#include "digests.hpp"
#include "libraries.hpp"

namespace hipfind {

// Names and constants are from sqlite3.h.
struct Database::Sqlite {
    static constexpr int out_of_memory = 7, row = 100, done = 101, null = 5;

    ~Sqlite() { close(connection); }

    const Library library = Library::of_system("libsqlite3.so.0", "winsqlite3.dll", "SQLite, which reads bundles");
    int (*open)(const char*, void**, int, const char*) = library["sqlite3_open_v2"];
    int (*close)(void*) = library["sqlite3_close"];
    int (*system_errno)(void*) = library["sqlite3_system_errno"];
    const char* (*errstr)(int) = library["sqlite3_errstr"];
    int (*prepare)(void*, const char*, int, void**, const char**) = library["sqlite3_prepare_v2"];
    int (*bind_text)(void*, int, const char*, int, void (*)(void*)) = library["sqlite3_bind_text"];
    int (*step)(void*) = library["sqlite3_step"];
    int (*finalize)(void*) = library["sqlite3_finalize"];
    int (*column_count)(void*) = library["sqlite3_column_count"];
    const char* (*column_name)(void*, int) = library["sqlite3_column_name"];
    int (*column_type)(void*, int) = library["sqlite3_column_type"];
    double (*column_double)(void*, int) = library["sqlite3_column_double"];
    const char* (*column_blob)(void*, int) = library["sqlite3_column_blob"];
    int (*column_bytes)(void*, int) = library["sqlite3_column_bytes"];

    void* connection = nullptr;
};

Database::Database(const std::string& path) : sqlite_(std::make_unique<Sqlite>()) {
    constexpr int read_only = 0x1, as_uri = 0x40, for_any_thread = 0x10000;
    // As an immutable file it takes no locks, and needs no folder that can be written.
    std::string uri = "file:";
    for (const char letter : path) uri += '%' + hexadecimal({&letter, 1});
    uri += "?immutable=1";
    if (const int status = sqlite_->open(uri.c_str(), &sqlite_->connection, read_only | as_uri | for_any_thread, nullptr)) {
        const int cause = sqlite_->system_errno(sqlite_->connection);
        fail(HIPFIND_NOT_FOUND, "cannot read %s: %s", path.c_str(), cause ? std::strerror(cause) : sqlite_->errstr(status));
    }
    // SQLite itself would fill a last page that is cut short with zeros.
    const std::vector<Row> sizes = query("SELECT page_count * page_size AS bytes FROM pragma_page_count, pragma_page_size");
    struct stat file;
    if (sizes.empty() || stat(path.c_str(), &file) || double(file.st_size) < sizes[0].number("bytes"))
        fail(HIPFIND_BAD_DATA, "it is cut short");
}

Database::~Database() = default;

std::vector<Database::Row> Database::query(const char* sql, const std::vector<std::string>& parameters) const {
    constexpr int text = 3, blob = 4, no_such_table_or_column = 1;
    const Sqlite& sqlite = *sqlite_;
    void* statement = nullptr;
    int status = sqlite.prepare(sqlite.connection, sql, -1, &statement, nullptr);
    const std::unique_ptr<void, int (*)(void*)> finalized(statement, sqlite.finalize);
    for (size_t index = 0; index < parameters.size() && !status; ++index)
        status = sqlite.bind_text(statement, int(index + 1), parameters[index].c_str(), -1, nullptr);
    std::vector<Row> rows;
    while ((!status || status == Sqlite::row) && (status = sqlite.step(statement)) == Sqlite::row) {
        Row& row = rows.emplace_back();
        for (int column = 0; column < sqlite.column_count(statement); ++column) {
            const char* const name = sqlite.column_name(statement, column);
            const int type = sqlite.column_type(statement, column);
            if (!name || type == Sqlite::null) continue;
            if (type != text && type != blob) row.numbers[name] = sqlite.column_double(statement, column);
            const char* const bytes = sqlite.column_blob(statement, column);
            row.texts[name].assign(bytes ? bytes : "", bytes ? sqlite.column_bytes(statement, column) : 0);
        }
    }
    if (status == Sqlite::out_of_memory) throw std::bad_alloc();
    if (status == no_such_table_or_column) fail(HIPFIND_BAD_DATA, "it lacks some of a bundle's tables");
    if (status != Sqlite::done) fail(HIPFIND_BAD_DATA, "%s", sqlite.errstr(status));
    return rows;
}

const std::string& Database::Row::text(const char* column) const {
    const auto found = texts.find(column);
    if (found == texts.end()) fail(HIPFIND_BAD_DATA, "a row has no %s", column);
    return found->second;
}

double Database::Row::number(const char* column, double otherwise) const {
    const auto found = numbers.find(column);
    return found == numbers.end() ? otherwise : found->second;
}

}  // namespace hipfind
